"""Running a method that uses the likelihood: its checkpoints, its progress, and the causes of its failure."""
