"""The tasks of reasoning-gym 0.1.25 that tests/manual/outside.py finds safe and reproducible."""

# The scorers of these tasks run the answer as Python, or accept anything. Each question has one
# correct answer, so an exact match replaces the scorer.
BY_EXACT_MATCH = ("binary_matrix", "game_of_life_halting", "spiral_matrix", "string_insertion")
RUN_THE_ANSWER = (
    *("countdown", "intermediate_integration", "n_queens", "polynomial_multiplication"),
    *("puzzle24", "simple_integration"),
)
# These tasks generate all their questions at once, or have few questions.
SIZES = {"acre": 2000, "word_ladder": 2000}
CHOICES = """
ab acre advanced_geometry aiw arc_1d arc_agi base_conversion basic_arithmetic bf
binary_alternation binary_matrix bitwise_arithmetic boxnet caesar_cipher calendar_arithmetic
chain_sum circuit_logic codeio coin_flip color_cube_rotation complex_arithmetic count_bits
count_primes course_schedule cryptarithm decimal_arithmetic decimal_chain_sum dice emoji_mystery
family_relationships figlet_font fraction_simplification game_of_life game_of_life_halting gcd
graph_color group_anagrams gsm_symbolic jugs kakurasu knights_knaves largest_island lcm
leg_counting letter_counting letter_jumble list_functions mahjong_puzzle manipulate_matrix maze
mini_sudoku modulo_grid needle_haystack number_filtering number_format number_sequence
number_sorting palindrome_generation palindrome_partitioning path_star polynomial_equations
pool_matrix power_function prime_factorization products propositional_logic quantum_lock rearc
rectangle_count rotate_matrix rotten_oranges rubiks_cube rush_hour self_reference
sentence_reordering shortest_path simple_equations simple_geometry sokoban spell_backward
spiral_matrix string_insertion string_manipulation string_splitting string_synthesis sudoku
survo syllogism time_intervals tower_of_hanoi tsumego word_ladder word_sequence_reversal
word_sorting zebra_puzzles
""".split()  # noqa: SIM905
