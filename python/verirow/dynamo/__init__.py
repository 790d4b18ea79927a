"""A worker for NVIDIA Dynamo. Run it with `python -m verirow.dynamo --model M`."""
