//! What two sequences have in common at their start.

/// How many items two sequences begin with alike.
pub fn shared_length<T: PartialEq>(one: &[T], other: &[T]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one == other).count()
}
