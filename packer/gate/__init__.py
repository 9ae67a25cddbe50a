"""The check command. The folder has another name so that it does not hide the function packer.check."""
