"""From bytes to records: finding, fetching and parsing whatever a user gives as data."""
