"""Cells, masks and linear scans."""
