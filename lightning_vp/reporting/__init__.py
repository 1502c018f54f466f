"""What the user reads: tags, the run card, the dashboard, and finished runs read back."""
