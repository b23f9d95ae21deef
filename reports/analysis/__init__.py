"""What results mean: findings, totals, and the changes between runs."""
