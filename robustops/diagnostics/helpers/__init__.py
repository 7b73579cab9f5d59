"""What the diagnostics share: data, runs, scores, seeds, weights and display."""
