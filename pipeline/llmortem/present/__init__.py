"""What is said (`views`, `report`), and how it looks (`render`)."""
