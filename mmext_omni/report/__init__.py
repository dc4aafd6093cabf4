"""What a run did, read from its work dir: as a picture, a table and a CSV file."""
