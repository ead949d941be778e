//! The arithmetic of counts that were taken for only part of the time.

/// What the kernel reports of one counter. The times are in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub count: u64,
    pub enabled: u64,
    pub running: u64,
}

impl Reading {
    pub fn minus(self, earlier: Self) -> Self {
        Self {
            count: self.count.saturating_sub(earlier.count),
            enabled: self.enabled.saturating_sub(earlier.enabled),
            running: self.running.saturating_sub(earlier.running),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            enabled: self.enabled + other.enabled,
            running: self.running + other.running,
        }
    }
}

/// An event's count over some threads or CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    /// `None` if it never got a hardware counter.
    pub count: Option<f64>,
    /// The share of the time for which it was counted. `None` if nothing ran.
    pub running: Option<f64>,
}

impl Estimate {
    pub const UNOBSERVED: Self = Self { count: None, running: Some(0.0) };

    /// The time in which a counter was not running is taken to be like the time in which it was.
    pub fn of(readings: &[Reading]) -> Self {
        let total = |part: fn(&Reading) -> f64| readings.iter().map(part).sum::<f64>();
        let (enabled, running) = (total(|reading| reading.enabled as f64), total(|reading| reading.running as f64));
        let count =
            if running >= enabled {
                Some(total(|reading| reading.count as f64))
            } else {
                let scaled = total(|one| {
                    if one.running == 0 { 0.0 } else { one.count as f64 * one.enabled as f64 / one.running as f64 }
                });
                let observed = total(|one| if one.running == 0 { 0.0 } else { one.enabled as f64 });
                Some(scaled * enabled / observed)
            };
        let is_unobserved = running == 0.0 && enabled > 0.0;
        Self { count: count.filter(|_| !is_unobserved), running: (enabled > 0.0).then(|| (running / enabled).min(1.0)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(count: u64, enabled: u64, running: u64) -> Reading {
        Reading { count, enabled, running }
    }

    fn estimate(readings: &[Reading]) -> (Option<f64>, Option<f64>) {
        let estimate = Estimate::of(readings);
        (estimate.count, estimate.running)
    }

    #[test]
    fn each_multiplexed_count_is_scaled_by_its_own_share() {
        assert_eq!(estimate(&[reading(100, 80, 20)]), (Some(400.0), Some(0.25)));
        assert_eq!(estimate(&[reading(100, 80, 20), reading(6, 80, 60)]), (Some(408.0), Some(0.5)));
    }

    #[test]
    fn a_counter_that_never_ran_is_not_zero_but_an_idle_program_is() {
        assert_eq!(estimate(&[reading(0, 80, 0)]), (None, Some(0.0)));
        assert_eq!(estimate(&[reading(0, 0, 0)]), (Some(0.0), None));
    }
}
