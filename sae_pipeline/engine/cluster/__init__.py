"""What steps on several machines share: how they find each other, and at which address."""
