"""Every check and every limit, as rules. Other layers measure, and call a rule to have the value judged."""
