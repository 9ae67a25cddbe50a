"""What is behind `packer.trainers`."""
