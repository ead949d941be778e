//! From the rounds of one recording to its rows: as they come, or once the measured programs have ended.

use perfql_base::{Job, Output, Result};
use perfql_perfdata::{Events, WallClock};
use perfql_samples::{Decoder, quality};

use super::Request;
use super::Run;
use super::during::During;
use super::rounds::{Round, Rounds};
use super::rows::Rows;

/// Beyond this, records are decoded even while the program runs.
const MAX_DEFERRED_BYTES: usize = 256 << 20;

pub struct Decoding<'a> {
    rounds: Rounds,
    rows: Rows<'a>,
    wall_clock: Option<WallClock>,
    deferred: Vec<Round>,
    /// How many more bytes may be deferred.
    room: usize,
}

impl<'a> Decoding<'a> {
    /// Programs that are compared must not share the machine with perfql's own work, so for them it defers that.
    pub fn new(
        events: Events,
        decoder: Decoder,
        wall_clock: Option<WallClock>,
        during: Option<During<'a>>,
        request: &Request,
    ) -> Self {
        let room = if request.is_repeated() { MAX_DEFERRED_BYTES } else { 0 };
        Self {
            rounds: Rounds::new(events),
            rows: Rows::new(decoder, during, request.name_timeout),
            wall_clock,
            deferred: Vec::new(),
            room,
        }
    }

    pub fn take(&mut self, round: Round, output: &mut dyn Output, job: &Job) -> Result<()> {
        self.room = self.room.saturating_sub(round.len());
        self.deferred.push(round);
        if self.room > 0 { Ok(()) } else { self.decode(output, job) }
    }

    fn decode(&mut self, output: &mut dyn Output, job: &Job) -> Result<()> {
        for mut round in std::mem::take(&mut self.deferred) {
            job.check_cancelled()?;
            self.rows.during.iter().for_each(|during| during.translate(&self.rounds.events, &mut round));
            let settled = self.rounds.advance(Round::clone(&round), |_, _| {});
            self.rows.during.iter().for_each(|during| during.wait_until(self.rounds.settled));
            self.rows.catch_up(&self.rounds, output, job)?;
            match &mut self.wall_clock {
                Some(wall_clock) => {
                    wall_clock.foresee(&self.rounds.events, &round);
                    wall_clock.add(&self.rounds.events, &round);
                    self.rows.follow(&self.rounds, wall_clock, false, output)?;
                }
                None => self.rows.decode(&self.rounds, &settled, output)?,
            }
            if let Some(during) = &mut self.rows.during {
                during.release(self.rounds.settled, output)?;
            }
        }
        Ok(())
    }

    pub fn report_losses(&self, name: &str, job: &Job) {
        quality::report_losses(job, name, &self.rounds.losses, &self.rounds.events, self.rounds.sample_records);
    }

    /// Gives the rest of the rows, and says what is amiss with any.
    pub fn finish(mut self, &Run { name, selection, job, .. }: &Run, output: &mut dyn Output) -> Result<()> {
        self.decode(output, job)?;
        self.report_losses(name, job);
        quality::report_hidden_programs(job, name, &self.rounds.timeline, &self.rounds.losses);
        if let Some(wall_clock) = &mut self.wall_clock {
            self.rows.follow(&self.rounds, wall_clock, true, output)?;
            quality::report_unknown_time(job, name, wall_clock);
        }
        self.rows.retry(&self.rounds, output, job)?;
        if let Some(during) = &mut self.rows.during {
            during.release(u64::MAX, output)?;
            during.report(job);
        }
        let quality = &self.rows.decoder.quality;
        quality.report(job, name);
        if selection.mixes_events() {
            let events = quality::MixedEvents::default();
            events.add(quality.sampled_events());
            events.notice().inspect(|notice| job.notice(notice));
        }
        Ok(())
    }
}
