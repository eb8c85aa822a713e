"""What the services share. Nothing here imports a service."""

VERSION = "0.1.0"
