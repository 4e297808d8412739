"""Planned, parallel and resumable conversion to standard formats."""
