"""A self-contained HTML page that compares runs."""

from experiments.dashboard.page import watch_dashboard, write_dashboard

__all__ = ["watch_dashboard", "write_dashboard"]
