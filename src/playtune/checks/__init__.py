"""The preflight, the watchdog and the export's check. docs/troubleshooting.md has each message."""
