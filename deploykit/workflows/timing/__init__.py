"""What `bench` is made of: sampling, signs of noise, estimates, kernels, baselines and limits."""
