"""What the tests share: seeded images, and ways to run, interrupt and inspect the pipeline."""
