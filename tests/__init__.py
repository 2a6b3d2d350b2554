"""The folders mirror the packages of onward. They are packages too, so that two files may share a name."""
