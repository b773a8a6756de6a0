"""What every process needs: errors, logging, signals, seeds, ranks and atomic writes."""
