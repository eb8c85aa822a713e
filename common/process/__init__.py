"""What every service process has: a loop, a pulse, a lock and a log."""
