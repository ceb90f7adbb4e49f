"""Looking at values from a stopped rank, without communicating, waiting or changing the job."""
