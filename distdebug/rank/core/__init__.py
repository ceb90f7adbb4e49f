"""What all code in a rank builds on: the launcher's channel, frames and patches."""
