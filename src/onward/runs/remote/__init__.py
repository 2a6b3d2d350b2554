"""Runs at fsspec URLs. "Bucket" stands for whatever the URL names.

`object_store` has the operations on keys, for each kind of URL. `bucket` reads a run there. `mirror` keeps one up to
date while training goes on in a local folder, through `uploader` on the `upload_thread`.
"""
