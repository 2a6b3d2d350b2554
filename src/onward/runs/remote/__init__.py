"""Runs at fsspec URLs. "Bucket" stands for whatever the URL names. docs/buckets.md describes the layout.

`object_store` has the operations on keys, `contents` tells from a listing which checkpoints there are, and `bucket`
reads a run by that. `mirror` keeps a bucket up to date while training goes on in a local cache: a start `reconcile`s
the two, and the `upload_thread` then runs the `uploader`, which puts checkpoints on the `shelf` behind the `fence`.
"""
