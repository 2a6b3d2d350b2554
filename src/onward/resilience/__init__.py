"""Gets a run over hangs, kills and failures: the watchdog, and the supervisor that starts processes again."""
