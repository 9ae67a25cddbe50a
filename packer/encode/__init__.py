"""Text to token ids, and spans of text to spans of tokens.

Once for a run, resolve.py makes a tokenizer/ folder from its cache, or has describe.py write one.

For each batch, start reading at batch.py. It hands the pieces of text to encoder.py, which runs a fast encoder and
checks it against reference.py. The result is the `Samples` of model.py.
"""
