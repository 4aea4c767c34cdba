"""What is put on a model's layers: attention, masks, recomputation, tiles and positions."""
