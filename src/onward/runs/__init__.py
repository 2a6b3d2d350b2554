"""The stored run. This package alone knows its files' names, their keys and their formats. It does not import torch."""
