"""Several agents in one PettingZoo environment. Each group that shares a policy is an ordinary learner."""
