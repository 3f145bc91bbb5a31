"""Starting the ranks of a job on this host, and ending all of them when one fails."""
