"""What a results file holds. `reports.storage` reads and writes it."""
