"""What `bench` is made of: sampling, signs of noise, kernels' times and baselines."""
