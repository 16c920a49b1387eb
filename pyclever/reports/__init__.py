"""From runs and published figures to one HTML file."""
