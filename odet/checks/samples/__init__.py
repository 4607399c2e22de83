"""Send the hardest pictures through a pipeline, and watch what each transform hands on."""
