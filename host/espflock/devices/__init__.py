"""Boards as the PC sees them: profiles, firmware files, ports and consoles."""
