"""Charts, each described once and drawn by either matplotlib or Plotly."""
