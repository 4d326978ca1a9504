//! Sequences of events into the decision code: the simulation, with the input making its choices.

use crate::world::host::{Embedded, Replicas};
use crate::world::{self, Chance};

pub fn check(input: &[u8]) {
    if std::env::var_os("KDEDUP_SIM_STORY").is_some() {
        crate::trace::TELLING.set(Some(0));
    }
    let mut chance = Chance::new(0, input);
    let run = if chance.one_in(3) { world::run::<Replicas> } else { world::run::<Embedded> };
    run(chance).unwrap();
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(0);
    (0..32).map(|_| std::iter::repeat_with(|| rng.u8(..)).take(1024).collect()).collect()
}
