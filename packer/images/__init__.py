"""What needs Pillow or a model's processor. A run with no image imports none of it."""

from importlib.util import find_spec

from packer.errors import PackerError

if find_spec("PIL") is None:
    raise PackerError("images need Pillow.", 'Install the extra: pip install ".[images]" in a clone of packer.')
