"""What a batch counts for when its loss is combined with those of other batches."""
