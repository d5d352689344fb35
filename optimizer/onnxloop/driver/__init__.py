"""One verb on one model: the job, its gates, the search for a faulty rewrite, specializing and wrapping."""
