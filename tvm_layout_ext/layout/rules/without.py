"""Operators that have no rule, and why. Their operands return to the original layout."""

from ..signature import no_rule

no_rule(
    """
    call_builtin_with_ctx call_dps_packed call_inplace_packed call_pure_packed call_py_func
    call_tir call_tir_inplace call_tir_with_grad invoke_closure invoke_pure_closure make_closure
    assert_op layout_ext.check print
    """,
    "it hands its tensors to opaque code",
)
no_rule(
    """
    shape_of inspect.tensor_byte_offset inspect.tensor_dtype_bits inspect.tensor_dtype_code
    inspect.tensor_dtype_lanes inspect.tensor_elem_offset inspect.tensor_ndim
    inspect.tensor_shape_i inspect.tensor_stride_i
    """,
    "it reports how a tensor is stored",
)
no_rule(
    """
    builtin.alloc_tensor memory.alloc_storage memory.alloc_tensor memory.ensure_zero_offset
    memory.kill_storage memory.kill_tensor memory.view vm.alloc_storage vm.alloc_tensor
    vm.call_tir_dyn vm.kill_object
    """,
    "it works on raw memory",
)
no_rule(
    """
    arange eye eye_like hamming_window meshgrid null_value outer shape_to_tensor tensor_to_shape
    multinomial_from_uniform nn.cross_entropy_with_logits
    """,
    "it takes only scalars, vectors or matrices whose axes have fixed roles",
)
no_rule("nonzero unique", "the order of its result follows the order in memory")
no_rule(
    "gather_nd index_put index_tensor",
    "its indices address the leading axes, in order",
)
no_rule("layout_transform", "its index map is written for one layout")
no_rule("einsum", "its subscripts are written for one layout")
no_rule(
    """
    nn.attention nn.attention_bias nn.attention_var_len nn.nll_loss nn.pixel_shuffle
    image.affine_grid vision.all_class_non_max_suppression vision.get_valid_counts
    vision.multibox_transform_loc vision.non_max_suppression vision.roi_pool
    """,
    "TVM defines it for one order of axes only",
)
no_rule("layout_ext.lookup", "it appears only after layouts are planned")
no_rule("layout_ext.masked_attention", "it takes the axes of TVM's attention")
no_rule(
    """
    collapse_sum_like collapse_sum_to grad.avg_pool2d_backward grad.end_checkpoint
    grad.max_pool2d_backward grad.nll_loss_backward grad.no_grad grad.start_checkpoint
    grad.take_backward
    """,
    "it belongs to a gradient, which must match the layout that was differentiated",
)
no_rule("builtin.stop_lift_params", "it marks a boundary that no rewrite may cross")
no_rule(
    """
    ccl.allgather ccl.scatter_from_worker0 dist.annotate_sharding dist.call_tir_local_view
    dist.redistribute dist.redistribute_replica_to_shard
    """,
    "all workers must agree on how the tensor is divided",
)
no_rule(
    """
    layout_ext.dequantize_blocks layout_ext.random_key layout_ext.recurrent layout_ext.suppress
    layout_ext.write_cache
    """,
    "each of its axes has a fixed role",
)
