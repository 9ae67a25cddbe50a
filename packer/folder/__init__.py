"""What every stage that writes needs: manifests, Arrow files, and output that appears whole or not at all."""
