"""Does a remedy work? Each question that runs rules asks this of their hypotheses."""
