"""What the commands and the dashboard show of the fleet."""
