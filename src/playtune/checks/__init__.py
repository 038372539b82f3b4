"""The preflight, the watchdog and the export check. docs/troubleshooting.md lists the messages."""
