"""Run folders at fsspec URLs. Training goes on in a local folder, and a thread mirrors it to the bucket.

"Bucket" stands for whatever the URL names. Only `checkpoints` imports torch, so `onward status` does not wait for that.
"""
