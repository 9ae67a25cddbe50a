from packer.wording import error_in_keys, in_keys

__all__ = ["error_in_keys", "in_keys"]
