"""The tests of the CPU's kernels, against the same references."""

# ruff: noqa: F401
from tests.cases.ops import (
    test_among_computes_of_the_users_own,
    test_any_gradient,
    test_any_norm_with_its_statistics,
    test_any_pool,
    test_indices_name_the_first_maximum,
    test_scale_shift,
    test_wider_statistics_and_an_output_that_is_left_out,
)
from tests.kernels.cpu.test_conv import test_any_convolution, test_any_transposed_convolution
from tests.kernels.cpu.test_dense import test_any_matmul_takes_its_bias_and_activation
from tests.kernels.cpu.test_pool import test_a_maximum_keeps_minus_infinity_and_nan
from tests.kernels.cpu.test_pool import test_any_pool as test_any_pool_in_either_layout
from tests.kernels.cpu.test_reductions import (
    test_an_exported_group_norm_is_one_kernel,
    test_any_plane,
    test_instance_norm_of_hard_planes,
    test_instance_norm_whose_first_element_is_an_outlier,
)
from tests.kernels.test_cases import test_cases
from tests.onnx.converters.test_guards import (
    test_a_name_in_a_message_stays_text,
    test_bad_values_are_refused_and_the_model_stays_usable,
)
from tests.onnx.converters.test_recurrent import test_against_the_reference as test_recurrent_layers
from tests.relax.test_claim import test_any_graph
from tests.relax.test_floats import (
    test_floats_are_not_simplified_as_real_numbers,
    test_nan_passes_through_relu_wherever_it_is_fused,
)
