"""Ready review functions for classification and regression, with mixup."""
