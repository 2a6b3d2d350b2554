"""Distributed training: launching, collectives, DDP and FSDP."""
