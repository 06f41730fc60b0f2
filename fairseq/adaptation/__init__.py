"""fairseq-adapt: from a translation memory to an adapter and a report."""
